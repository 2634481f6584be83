"""The durability rules, written once for every store.

A workflow runs on a `WorkflowLoop`, where each thing that it awaits is a `Call`. The `Execution`
asks the line's `Ledger` for a record that may stand for the call, and otherwise performs it on the
host's loop, has the `Writer` commit the outcome, and only then lets the workflow see it.
"""
