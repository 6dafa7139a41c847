"""Runs a function under a budget and measures it. Nothing here knows about tuning.

::

    caller                          template                    trial (one per run)
    ------                          --------                    -------------------
    never starts the back end       imports the back end,       starts the back end under its
    packs the task (payload)  ----> never starts it;      ----> limit, runs the task, reports,
    answers calls (process)         forks on request            exits (worker)
    watches memory (watchdog)       (template)
          ^                                                           |
          +---------- calls, results and output, over pipes ----------+

The caller owns everything. The template and each trial hold one end of a lifeline whose other end
only the caller has, so the kernel ends them when the caller ends, however it does. Large arrays sit
in one nameless file that each trial maps. Where forking is unsafe there is no template, and each
trial is a new interpreter.
"""
