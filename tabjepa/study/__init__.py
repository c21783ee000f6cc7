"""The configuration of a study, and its stored state.

`loading` turns a study file into a `specification.Study`. `directory` and `manifest` describe what is stored.
`reconciliation` combines the two, and `submission` reads and writes on its behalf. Nothing in this package trains.
"""
