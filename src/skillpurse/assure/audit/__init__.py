"""Do an agent's ceilings bind, and what happens then?

The agent is a black box. All that is observed is its requests, their times, its exit code and its stdout, and it has
survived a spend if it asks again. ``trial`` runs it once, ``probe`` spends in that run, and ``survey``, ``counts``,
``tokens``, ``seconds``, ``resets`` and ``caller`` each answer one question. ``black_box`` and ``gated`` put them in order.
"""
