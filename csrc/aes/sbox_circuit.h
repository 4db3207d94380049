// The AES S-box as the Boolean circuit of Boyar and Peralta, under their names for its wires.
#pragma once

#include "aes/platform.h"

namespace falkor::aes {

// bit[k] holds bit k of many bytes.
template <class Plane>
FALKOR_SHARED void substitute(Plane (&bit)[8]) {
  const Plane x0 = bit[7], x1 = bit[6], x2 = bit[5], x3 = bit[4];
  const Plane x4 = bit[3], x5 = bit[2], x6 = bit[1], x7 = bit[0];

  // Into the tower field.
  const Plane y14 = x3 ^ x5, y13 = x0 ^ x6, y9 = x0 ^ x3, y8 = x0 ^ x5, t0 = x1 ^ x2;
  const Plane y1 = t0 ^ x7, y4 = y1 ^ x3, y12 = y13 ^ y14, y2 = y1 ^ x0, y5 = y1 ^ x6;
  const Plane y3 = y5 ^ y8, t1 = x4 ^ y12, y15 = t1 ^ x5, y20 = t1 ^ x1, y6 = y15 ^ x7;
  const Plane y10 = y15 ^ t0, y11 = y20 ^ y9, y7 = x7 ^ y11, y17 = y10 ^ y11, y19 = y10 ^ y8;
  const Plane y16 = t0 ^ y11, y21 = y13 ^ y16, y18 = x0 ^ y16;

  // The inverse.
  const Plane t2 = y12 & y15, t4 = (y3 & y6) ^ t2, t6 = (y4 & x7) ^ t2;
  const Plane t7 = y13 & y16, t9 = (y5 & y1) ^ t7, t11 = (y2 & y7) ^ t7;
  const Plane t12 = y9 & y11, t14 = (y14 & y17) ^ t12, t16 = (y8 & y10) ^ t12;
  const Plane t21 = t4 ^ t14 ^ y20, t22 = t6 ^ t16 ^ y19;
  const Plane t23 = t9 ^ t14 ^ y21, t24 = t11 ^ t16 ^ y18;
  const Plane t25 = t21 ^ t22, t26 = t21 & t23, t27 = t24 ^ t26, t29 = (t25 & t27) ^ t22;
  const Plane t33 = ((t22 ^ t26) & (t23 ^ t24)) ^ t24, t36 = t24 & (t27 ^ t33);
  const Plane t37 = t36 ^ t23 ^ t33, t40 = t25 ^ (t29 & (t27 ^ t36));
  const Plane t41 = t40 ^ t37, t42 = t29 ^ t33, t43 = t29 ^ t40, t44 = t33 ^ t37, t45 = t42 ^ t41;
  const Plane z0 = t44 & y15, z1 = t37 & y6, z2 = t33 & x7, z3 = t43 & y16, z4 = t40 & y1;
  const Plane z5 = t29 & y7, z6 = t42 & y11, z7 = t45 & y17, z8 = t41 & y10, z9 = t44 & y12;
  const Plane z10 = t37 & y3, z11 = t33 & y4, z12 = t43 & y13, z13 = t40 & y5, z14 = t29 & y2;
  const Plane z15 = t42 & y9, z16 = t45 & y14, z17 = t41 & y8;

  // Back out, through the affine map.
  const Plane t46 = z15 ^ z16, t48 = z5 ^ z13, t49 = z9 ^ z10, t50 = z2 ^ z12, t52 = z7 ^ z8;
  const Plane t53 = z0 ^ z3, t57 = t50 ^ t53, t58 = z4 ^ t46, t59 = z3 ^ z6 ^ z7;
  const Plane t61 = z14 ^ t57, t62 = t52 ^ t58, t63 = t49 ^ t58, t64 = z4 ^ t59;
  const Plane t65 = t61 ^ t62, t66 = z1 ^ t63;
  bit[7] = t59 ^ t63;
  bit[4] = t53 ^ t66;
  bit[6] = ~(t64 ^ bit[4]);
  bit[5] = ~(z16 ^ z17 ^ t64 ^ t65);
  bit[3] = z2 ^ z5 ^ t66;
  bit[2] = z10 ^ z11 ^ t65;
  bit[1] = ~(z12 ^ t48 ^ t62);
  bit[0] = ~(t48 ^ t46 ^ t57);
}

}  // namespace falkor::aes
