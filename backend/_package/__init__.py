"""Packages: one file that runs a model with no Python. A .pte shares most of this.

Writing: `building` has `interface` describe the program, and `cpu_code` (with the compilers of `machines`) or
`cuda_code` build it. `undo` plans how a failed call's state is put back. `container` is the file's format.
Reading: `files` tells the two kinds apart, and `loading` opens the code through `native` or `cuda_instance`.
Calling: `convention` flattens arguments and rebuilds results, and `checks` refuses bad inputs, by what
`dense` says of their memory.
The command line prints with `summary`, and reads NumPy files with `arrays`.
"""
