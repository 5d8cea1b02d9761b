"""From statistics to scales, integer weights and Q/DQ nodes."""
