"""Each feature through the library, the command and the HTTP API, small and large."""
