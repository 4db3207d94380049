// Spreads the rows of a batch over threads.
#pragma once

#include "kernels/lattice/polynomials.h"
#include "kernels/parallel.h"

namespace falkor::lattice {

// Runs task(polynomial, prime, row) on each row.
template <class Task>
void for_each_row(Cpu cpu, const Ring& ring, Output batch, const Task& task) {
  const size_t primes = ring.moduli.size(), rows = batch.polynomials * primes;
  const Cpu useful = kernels::at_most(cpu, rows * ring.degree / kernels::kTileWords);
  kernels::parallel_for(useful, rows, [&](size_t i) {
    task(i / primes, i % primes, Row{batch.data + (i * ring.degree), ring.degree});
  });
}

}  // namespace falkor::lattice
