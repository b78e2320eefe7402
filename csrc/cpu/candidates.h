// Scoring a chunk of candidates, on the CPU. See algorithms/search_primitives.h.
#pragma once

#include "cpu/softmax.h"
#include "cpu/team.h"
// These come first.
#include "algorithms/heads.h"

namespace uapml::UAPML_TARGET {

template <class T>
void squared_norms(Team<T>& team, int rows, int size, Matrix<const T> m, T* out) {
  team.row_sums(
      rows, size, [=](int i, auto at) { return at.load(m[i]) * at.load(m[i]); },
      [=](int i, T square) { out[i] = square; });
}

template <class T>
class CandidateDots {
 public:
  static constexpr bool kCanRunAcrossTasks = true;

  CandidateDots(const CosineSearch<T>& p, Arena&)
      : block(p.per_task ? 1 : least(kBlock, ceil_div(p.tasks, p.task_blocks))),
        chunk(least(most(kChunkBytes / int(sizeof(T)) / most(p.size, 1) / 48, 1) * 48, 240)),
        size_(p.size) {}

  void multiply(Team<T>& team, int tasks, int count, Matrix<T> dots, Matrix<const T> outputs,
                Matrix<const T> vectors, T* squares) const {
    team.dots(tasks, count, size_, dots, outputs, vectors, {});
    squared_norms(team, count, size_, vectors, squares);
  }

  const int block, chunk;

 private:
  // A chunk of candidates is read twice, the second time from L1.
  static constexpr int kBlock = 64, kChunkBytes = 16 << 10;

  const int size_;
};

template <class T>
class PromptColumns {
 public:
  static constexpr int kChunk = 64, kTasks = 4;

  PromptColumns(const TaskSearch<T>& p, Arena& arena)
      : block_(examples_at_a_time(p)), logits_(matrix(arena, block_ * (p.ways - 1))) {}

  static Matrix<T> matrix(Arena& arena, int rows) { return arena.matrix<T>(rows, kChunk); }
  static Matrix<T> transposed(Arena& arena, int rows) { return matrix(arena, rows); }

  void transpose(Team<T>& team, int count, int size, Matrix<T> to, Matrix<const T> from) const {
    team.transpose(count, size, to, from);
  }

  void product(Team<T>& team, int m, int count, int k, Matrix<T> out, Matrix<const T> a,
               Matrix<const T> b) const {
    team.product(m, count, k, out, a, b, {});
  }

  template <bool Shifted, class HeadsOf>
  void compare(Team<T>& team, int tasks, HeadsOf heads_of, int count, Matrix<const T> x,
               Matrix<T> dots, Matrix<T> squares) const {
    for (int task = 0; task < tasks; ++task) {
      const Heads<T> heads = heads_of(task);
      for (int first = 0; first < heads.examples;) {
        const int limit = least(block_, heads.examples - first);
        int run = 0;  // of real examples
        while (run < limit && heads.real(first + run)) ++run;
        if (run) {
          heads.evaluate(team, Shifted, first, run, count, logits_, x);
          add_examples(team, heads, first, run, count, dots[task], squares[task]);
        }
        first += most(run, 1);
      }
    }
  }

 private:
  void add_examples(Team<T>& team, const Heads<T>& heads, int first, int examples, int count,
                    T* dots, T* squares) const {
    team.sweep(examples, count, [=, logits = logits_, others = heads.others](int i, auto at) {
      const T* const own = heads.own_of(first + i);
      const Matrix<T> rows = logits.from(Index(i) * others);
      Agreement<Vector<T>> agreement(at.all(own[others]));
      agreement.add(others, [&](int c) { return at.load(rows[c]); }, [&](int c) { return own[c]; });
      Vector<T> dot = at.load(dots), square = at.load(squares);
      agreement.add_to(dot, square);
      at.store(dots, dot), at.store(squares, square);
    });
  }

  const int block_;
  const Matrix<T> logits_;
};

}  // namespace uapml::UAPML_TARGET
