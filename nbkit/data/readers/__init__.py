"""From files, folders, the Hub and tables in memory to rows."""
