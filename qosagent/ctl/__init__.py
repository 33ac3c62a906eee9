"""The qosctl program. Heavy libraries are imported where they are used, so that it starts quickly."""
