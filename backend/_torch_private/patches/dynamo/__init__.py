"""Patches to Dynamo and AOTAutograd."""
