"""Saves the attributes that training changes, and that no `state_dict` has.

`graph` finds what can be reached from the state, and remembers it as the script built it. `tracker`
compares that with the present. `encode` and `restore` turn a change into plain data and back.
`rules` says what must be left alone, because it belongs to the process or to a framework.
"""
