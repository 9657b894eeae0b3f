"""llama.cpp's files, as the checkpoint that they were converted from.

`files` finds them, and `header` reads what they hold. `config` and `tokenizer` make the usual small files of that.
`names` gives each tensor transformers' name and order, `tensor` reads one, and `blocks` unpacks its levels.
"""
