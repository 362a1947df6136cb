"""From a model to an ExportedProgram, and from any ExportedProgram to a graph that lowering takes."""
