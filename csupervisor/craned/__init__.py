"""The front door under craned. Protobuf types stop here."""
