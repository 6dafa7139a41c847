"""Running a function under a budget, and measuring it. Nothing here knows about tuning.

`base.Executor` is the interface, and `inline`, `local` and `ray` implement it. On one machine::

    caller                          fork server                 trial (one per run)
    ------                          -----------                 -------------------
    never starts the backend        imports the backend,        starts the backend under its
    packs the task (packing)  ----> never starts it, and  ----> limit, runs the task, reports
    answers its calls (child)       forks on request            and exits (worker)
    watches it (watchdog)           (fork_server)
          ^                                                           |
          +---------- calls, results and output, over pipes ----------+

The fork server and each trial hold one end of a pipe whose other end only the caller has, so the
kernel ends them when the caller ends, however it does. Large arrays sit in one nameless file that
each trial maps. Where forking is unsafe there is no fork server, and each trial is a new
interpreter.
"""
