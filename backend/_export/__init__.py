"""`latebind.export`: traces a model, with its Python control flow, into an ExportedProgram.

Entry: api, inputs, tracing, first_call, answers, outputs, lineage, assembly.
Recording calls as nodes: mode, recorder, graphs, memory, arithmetic, cleanup.
Converting a function's source: sources, syntax, naming, rewriting, conversion, redirection.
What converted code calls: runtime, frames, variables, callers, substitutes, sequences, lookups, spelling.
Rejoining paths: regions, structured, state, heap, joining, templates, values, lists.
Towards lowering: flatten, foreign, relabelling.
"""
