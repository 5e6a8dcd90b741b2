package inbox

// The rest of this file is for those who change the package.
//
// # The stored format
//
// A mark is a row of dedup_inbox. schema.sql has that table for PostgreSQL, and mysql.sql for MySQL. A mark's key_hash is
// the whole SHA-256 of its key, with no namespace. On MySQL, claimed_at is in UTC, and the random claim_id tells
// a claim which rows it has made.
//
// Do fills two more columns. The column fingerprint has the first 16 bytes of the SHA-256 of the bytes in its option. The column result
// has the byte 01, and then the JSON or the []byte itself. Once and Claim leave result NULL, and they also
// work on a PostgreSQL table that lacks both columns.
//
// If a mark's key contains a step's key, fingerprint has 32 bytes. The first half is the fingerprint of Do's
// own option, or 16 zeros. The second half is a binding, whose purpose binding.go explains.
//
// The binding is the first 16 bytes of the SHA-256 of the fingerprint of the step's call, without its host. If that
// call's own key contains a step's key, the outer call's fingerprint is appended before hashing, and so on outwards.
// Where these calls have no fingerprint there is no binding. A mark without a binding matches every request.
//
// # Duplicates on PostgreSQL
//
// With a synchronous standby, a duplicate may have to commit a write, to be sure that the standby has the mark. Every
// duplicate does so under SERIALIZABLE, in a program that uses only Claim, or if the user cannot read xmin.
