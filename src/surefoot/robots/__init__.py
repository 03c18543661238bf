"""From a robot's file to a typed `Robot` and an uncompiled spec. Nothing here knows a task."""
