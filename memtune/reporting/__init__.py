"""Tables and summaries of a project. They are made from saved records alone, without Keras."""
