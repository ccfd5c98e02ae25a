"""Uses a trained model. `translator.search_lines` takes a line through these files, in this order.

plan        checks and settles the options
segments    numbers the line, and takes off its tags
documents/  finds its sentences, shows the model their words as `spelling` and `glossary` say, and puts back the rest
chunks      cuts what is too long, turns each chunk into ids, and the ids that are found into text
batching    deals the ids into batches of a few shapes
programs    runs a search of `t2t_jax.search` on the devices, with `decoders` or `live_step`, and `weights`
mbr         if asked to, chooses among what is found
"""
