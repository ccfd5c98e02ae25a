"""What is done to text before and after the model sees it. Nothing here knows JAX, a network or a search.

layout    takes a line apart into `sentences`, each with the `spans` that `protecting` finds, and joins them again
masking   decides what the model is shown of a sentence, with `spelling` and the `glossary`
holes     repairs a word of the translation that has the unknown token
draft     reads the translation as words with their `alignment`
placing   puts the spans back among those words
checking  compares the finished translation with its source. Before `draft`, it also corrects wrong digits
forcing   plans another search, if a term of the glossary is missing
"""
