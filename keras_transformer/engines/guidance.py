"""How approved translations of similar sentences guide the search, with no training, in both engines.

It is nearest-neighbour translation over a handful of examples (SK-MT, Dai et al. 2023):

1. An example is split into sentences if both its sides have as many, and gets stand-ins as a text does.
2. A sentence with no example that is similar enough, by the edit distance of their subwords, takes none. Any
   other takes a few in turn. Each is the one that has most of the sentence's subwords, and pairs of those,
   which the earlier ones lack. Four of these are as good as the eight most similar.
3. The model reads those. Each subword of their targets becomes an *entry*, with the decoder's state before it
   and the log-probability that the model gave it there.
4. At each step of the search, every entry votes for its subword, against the model's own single vote:

       p(y) = (the model's p(y) + the votes for y) / (1 + all votes)
       log vote = BASE + BY_STATE * cosine + BY_SIMILARITY * similarity - BY_FALL * log(1 + fall)
                  - BY_REPEAT * repeats

Raw states all point one way, so the cosine is that of states which are standardised by the sentence's own
entries. That calibrates it for any model. The *fall* is how far the subword's log-probability is below the
one that it had in the example. An approved word that the model would never choose does not fall, since it is
as unlikely in both places. A word that the new source no longer supports, such as a number, falls far.
*Repeats* are how much more often the hypothesis has the subword than the example had it so far. After a
subword that the model hardly knows, its state hardly changes, and the same entry would win again and again.
"""

MAX_EXAMPLES = 64  # A text's further examples are ignored, and so are their sentences past this number.
MOST_PIECES = 200  # A longer source or target is ignored, since reading it would cost too much.

MOST_READ = 4  # Reading four examples costs about as much as the search.
# These are in percent, so that both engines round alike. An example's worth is the share of the sentence that
# it newly covers, and this share of its similarity.
LEAST_SIMILARITY, SIMILARITY_WORTH, LEAST_WORTH = 30, 30, 10

# These were fitted with t5-small, on pairs that were held out of a memory of software messages.
BASE, BY_STATE, BY_SIMILARITY, BY_FALL, BY_REPEAT = -6.5, 9.0, 2.2, 2.4, 2.0
# A close match with another number of negations can lead the search far from the model's own path before the
# two disagree. From that similarity on, its log votes are this much lower.
CLOSE_SIMILARITY, BY_NEGATION = 50, 6.0
DAMPING = 0.05  # Each dimension's variance gains this share of the mean one, as a few entries show it poorly.
