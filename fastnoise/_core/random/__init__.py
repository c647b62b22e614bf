"""Random rows. A batch is a pure function of a 64-bit key and its number, so threads can make any part of a draw.

    cursor      a sampler's key and position; checks arguments; reads ahead through batch_cache
      |         (history: the weights that a weighted sampler's recent batches were drawn under)
    schemes     batch t of each scheme, its corrections, and the sharing of many batches among threads
      |         (one_off: the same for `choice`, `permutation` and lazy orders)
      +- subset       few distinct rows: draw independently, then redraw the repeats
      +- shuffle      many distinct rows: Fisher-Yates, after Rao and Sandelius's scatter if they outgrow the cache
      +- feistel      a permutation that is never stored: a Feistel network with cycle walking
      +- weight_tree  rows in proportion to weights: a 32-way sum tree
      |
    generator   random words by position, and bounded integers by Lemire's multiply and reject
    philox      the block function

A key has 2^64 streams of words. Stream t < 2^63 belongs to batch t, or to epoch t. Those from 2^63 on run across
batches: the first 13 serve independent draws and the levels of a weight tree, and `sampling/sampler.py` numbers its
own from 2^63 + 64. There a rejected word is replaced under another key, so that no later word moves.

Before you change a kernel:

- A result must not depend on the threads, on the vector width, or on how batches are split between calls. So an index
  is never decided by fused multiply-add or by libm.
- Constants marked "changes draws" choose between algorithms or decide which words they read. Any other only tunes
  speed. `tests/stored/draws.json` pins the draws, and the lazy order, with its shuffle of small n, is a stored format.
- Kernels hold no GIL and trust their input. They report failure and Ctrl-C through their `ParallelContext`, and may
  then leave the output unfinished, so check it before using rows as indices.
"""

from .. import vector_folder

__path__.append(vector_folder(__path__[0]))
