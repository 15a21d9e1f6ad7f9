"""CraneSched's messages and calls. Protobuf types stop here."""
