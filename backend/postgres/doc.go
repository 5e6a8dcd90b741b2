package postgres

// The rest of this file is for those who change the package.
//
// # The stored format
//
// A record is a row of dedup_records, and a fence is the next number of the sequence dedup_fences. schema.sql has both.
//
// A listed record expires at 3000-01-01 UTC plus a number of microseconds. That number is made of the first 2 bytes of
// the SHA-256 of the list's name, and then the first 5 bytes of the SHA-256 of the key. list.go gives the reason.
