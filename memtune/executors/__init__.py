"""Runs a function under a budget and measures it. Nothing here knows about tuning.

::

    caller                          fork server                    trial (one per run)
    ------                          --------                    -------------------
    never starts the backend       imports the backend,       starts the backend under its
    packs the task (payload)  ----> never starts it;      ----> limit, runs the task, reports,
    answers calls (process)         forks on request            exits (worker)
    watches memory (watchdog)       (fork server)
          ^                                                           |
          +---------- calls, results and output, over pipes ----------+

The caller owns everything. The fork server and each trial hold one end of a lifeline whose other
end only the caller has, so the kernel ends them when the caller ends, however it does. Large arrays
sit in one nameless file that each trial maps. Where forking is unsafe there is no fork server, and
each trial is a new interpreter.
"""
