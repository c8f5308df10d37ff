"""Reading a trainer's or an engine's sampling settings.

read a config     files.py reads a file and its parents; tree.py looks into it, or into any config object
know a trainer    trainers.py says where each keeps its settings; settings.py reads them from there
know an engine    engines.py says how each samples; checkpoint.py what it takes from the model
the result        load.py puts the two together; values.py has each parameter's names and range
"""

__all__: list[str] = []
