// The negacyclic number-theoretic transform, with lazy reduction. See lanes.h.
//
// Its two narrowest layers work inside pairs of vectors, and leave those shuffled.
#pragma once

// Cooley and Tukey's, on numbers below 4p.
FALKOR_INLINE void butterfly(const Field& field, Lanes& x, Lanes& y, Factors w) {
  const Lanes kept = subtract_if_past(x, field.twice_p), turned = field.times(y, w);
  x = kept + turned;
  y = kept - turned + field.twice_p;
}

// Gentleman and Sande's, on numbers below 2p.
FALKOR_INLINE void butterfly_back(const Field& field, Lanes& x, Lanes& y, Factors w) {
  const Lanes difference = x - y + field.twice_p;
  x = subtract_if_past(x + y, field.twice_p);
  y = field.times(difference, w);
}

FALKOR_INLINE Factors one_root(Twiddles roots, size_t i) {
  return spread(Factor{roots.for_low[i], roots.for_high[i]});
}

FALKOR_INLINE Factors two_roots(Twiddles roots, size_t i) {
  const uint64_t *low = roots.for_low + i, *high = roots.for_high + i;
  return {Lanes{low[0], low[0], low[1], low[1]}, Lanes{high[0], high[0], high[1], high[1]}};
}

FALKOR_INLINE Factors four_roots(Twiddles roots, size_t i) {
  return {read(roots.for_low + i), read(roots.for_high + i)};
}

// Turns each pair of vectors that lie `gap` apart, by what step(group) returns for their group.
template <class Step>
FALKOR_INLINE void layer(Row row, size_t gap, const Step& step) {
  for (size_t start = 0, group = row.size / (2 * gap); start < row.size; start += 2 * gap) {
    const auto turn = step(group++);
    for (uint64_t* at = row.data + start; at < row.data + start + gap; at += kLanes) {
      Lanes x = read(at), y = read(at + gap);
      turn(x, y);
      write(at, x);
      write(at + gap, y);
    }
  }
}

inline void transform(Modulus modulus, Twiddles roots, Row row) {
  const Field field(modulus);
  for (size_t gap = row.size / 2; gap >= kLanes; gap /= 2) {
    layer(row, gap, [&](size_t group) {
      return [&, w = one_root(roots, group)](Lanes& x, Lanes& y) { butterfly(field, x, y, w); };
    });
  }
  layer(row, kLanes, [&](size_t group) {
    return [&, group](Lanes& x, Lanes& y) {
      swap_pairs(x, y);
      butterfly(field, x, y, two_roots(roots, 2 * group));
    };
  });
  layer(row, kLanes, [&](size_t group) {
    return [&, group](Lanes& x, Lanes& y) {
      swap_singles(x, y);
      butterfly(field, x, y, four_roots(roots, 4 * group));
      x = field.reduce(subtract_if_past(x, field.twice_p));
      y = field.reduce(subtract_if_past(y, field.twice_p));
    };
  });
}

inline void transform_back(Modulus modulus, Twiddles roots, Factor scale, Row row) {
  const Field field(modulus);
  layer(row, kLanes, [&](size_t group) {
    return [&, group](Lanes& x, Lanes& y) {
      butterfly_back(field, x, y, four_roots(roots, 4 * group));
      swap_singles(x, y);
    };
  });
  layer(row, kLanes, [&](size_t group) {
    return [&, group](Lanes& x, Lanes& y) {
      butterfly_back(field, x, y, two_roots(roots, 2 * group));
      swap_pairs(x, y);
    };
  });
  for (size_t gap = kLanes; gap < row.size / 2; gap *= 2) {
    layer(row, gap, [&](size_t group) {
      return
          [&, w = one_root(roots, group)](Lanes& x, Lanes& y) { butterfly_back(field, x, y, w); };
    });
  }
  // The last layer has one root, which takes the scale in.
  const uint64_t root = modulus.times(roots.for_low[1], modulus.prime - (modulus.prime >> 32));
  const Factors plain = spread(scale);
  const Factors turned =
      spread(Factor{modulus.times(scale.for_low, root), modulus.times(scale.for_high, root)});
  layer(row, row.size / 2, [&](size_t /*group*/) {
    return [&](Lanes& x, Lanes& y) {
      butterfly_back(field, x, y, turned);
      x = field.reduce(field.times(x, plain));
      y = field.reduce(y);
    };
  });
}
