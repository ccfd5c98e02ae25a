"""Takes a document apart into plain segments, and puts its translation together.

messages    takes an ICU message apart into lines
lines       takes a line apart, by its `layout`, into sentences with their `protected` spans
inline      has each sentence translated whole, by the three below
masking     decides what the model is shown
draft       gives its translation the wanted terms and the capitals
placing     puts the spans back, where attention says that they belong
elements    names the tags of HTML that end a sentence

Nothing here knows a network or a search: they are passed in as the functions of a `Model`.
"""
