"""From a reply to a candidate, and what is known of earlier attempts and of the incumbent."""
