"""JSON schemas as grammars, in llguidance's dialect of Lark, and a bound on what compiling a grammar costs.

llguidance compiles schemas itself, but only to JSON, with keys in a fixed order and numbers of any length.
Tool calls need any order and other notations. Counterpart: llama.cpp's `json_schema_to_grammar`.
"""
