"""Running tasks on a Ray cluster. Nothing outside this package imports Ray.

::

    caller (executor)               Ray                         a node (node)
    -----------------               ---                         -------------
    packs the task, and asks   ---> places the task, and   ---> starts the same isolated process
    for its share (resources)       tells the caller if         as on the caller's machine, under
    answers its calls          <--- its node is lost       <--- the budget, and watches it

Ray only keeps count of resources, and enforces none. Large arrays go through its object store once,
and the files that a task writes come back with its result.
"""
