-- Makes the store smaller for the same notes.

UPDATE memories SET digest = substr(digest, 1, 16);

-- The next step writes the postings again, in a shorter form and in larger blocks.
DELETE FROM search_postings;
