from whydiff.graph.casting import upcast_nodes
from whydiff.graph.editing import Editor


def widen_model(model, names):
    editor = Editor(model)
    upcast_nodes(editor, names)
    return editor.finish()
