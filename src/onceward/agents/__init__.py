"""Agents: a loop of journaled model turns and tool calls."""
