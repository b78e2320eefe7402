// The coarse steps of the searches, which each back end tunes in its own way. Each ends in a
// barrier.
//
// A Shortlist holds a task's best candidates so far, and `list(row)` gives a row's.
//   clear_lists(team, m, list)         fills them with -inf and -1
//   offer_rows(team, m, first, n, scratch, list, score)
//                                      offers score(row, at), of the n candidates from `first` on
//   sort_lists(team, m, list)          puts the best first, after the last offer
//   with_largest(team, n, values, f)   f(the place of the first largest value) on one member
//
// CandidateDots says how many tasks (`block`) and candidates (`chunk`) to take at a time.
//   multiply(team, m, n, dots, outputs, vectors, squares)
//                                      dots = outputs vectors', and the vectors' squared norms
//
// PromptColumns works on up to kChunk stored prompts, one in each column, for up to kTasks tasks.
//   transposed(arena, rows), matrix(arena, rows)   lay out what the next two write
//   transpose(team, n, size, to, prompts)
//   product(team, m, n, k, out, a, b)
//   compare<Shifted>(team, tasks, heads, n, x, dots, squares)
//                                      sums the Agreement of each real example of heads(task)
#pragma once

#ifdef UAPML_ON_CUDA
#include "cuda/candidate_dots.h"
#include "cuda/prompt_columns.h"
#include "cuda/shortlist.h"
#else
#include "cpu/candidates.h"
#include "cpu/shortlist.h"
#endif
