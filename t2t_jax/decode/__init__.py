"""From ids to ids. Start at `batching.search_ids`.

`queues` deals the sentences into queues of a few shapes, `packing` lays each queue out for the encoder, and `programs`
encodes and searches it. `network` is the model as those programs take it, in the number types of `precision`.
`scoring` runs the model on given targets, and `compiling` compiles every program.
"""
