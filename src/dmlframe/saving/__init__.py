"""Models without their rows: how they predict, and how they are written down. docs/deployment.md gives the format.

A fresh model predicts by first making its stored form, so it and a loaded one run the same code.

| File | Holds |
|---|---|
| `kinds` | `Stored`, the base of everything in a file, and its conversion to and from plain data |
| `files` | the container: `save`, `read`, and the base class `PicklesAsFile` |
| `steps`, `trees` | the general kinds of arithmetic, each of which gives one number a row |
| `programs` | `Program`, a list of steps, and the `Builder` that writes one |
| `export` | the encoding of `on` and every built-in learner, as steps |
| `inputs`, `drift` | how a frame's columns and group keys are read, and the warnings about them |
| `scoring` | `Scorer`, which gives each group's rows to its `Predictor`, on every kind of frame |

To add a kind of predictor, such as a forest or a tree of cuts, subclass `scoring.Predictor` as a frozen dataclass with
a `kind` and a `check`. Its fields are all that is written, and `kinds` says which types they may have; one may be
another predictor, as for a threshold on an effect. It gets its encoded columns from a `Program`, which
`export.encoded` starts, and `trees.Trees` serves for checked node arrays. `effects/stored.py` has two examples.

To add a kind of model, such as a policy, write a `Stored` class that holds a `Scorer`, as `stored.StoredCate`
does, and name it in `dmlframe/loading.py`. `effects.scorers.scorer_of` makes the scorer from a fit's predictors.
The public class then extends `files.PicklesAsFile`, and calls `files.save` and `scoring.extended`, as `Cate` does.

Released kinds never change: their names, fields and meanings are format 1. A new meaning is a new kind.
"""
