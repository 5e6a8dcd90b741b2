package inbox

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"time"
)

// A table is dedup_inbox in one kind of database. It has the SQL, and an Inbox has the rules.
// Its errors are the driver's own.
type table[Tx any] interface {
	// begin and commit are for a transaction that may run the user's work.
	begin(ctx context.Context) (Tx, endFunc, error)
	commit(ctx context.Context, tx Tx, p pending) error

	// A transaction from begin has one claim or claimAll, before any work.
	claim(ctx context.Context, tx Tx, by owner, hash []byte, m mark) (claim, error)
	// claimAll is given hashes end to end, and gives back in the same form those that it has marked.
	// They come sorted, so that two batches meet their common keys in the same order.
	claimAll(ctx context.Context, tx Tx, by owner, hashes []byte, b bindings) (marked []byte, p pending, err error)
	// awaitsStandby reports whether a commit of tx would now wait for a standby.
	awaitsStandby(ctx context.Context, tx Tx) (bool, error)

	// keepsFingerprints reports whether tx can write and read the column fingerprint.
	keepsFingerprints(ctx context.Context, tx Tx) (bool, error)
	// readFingerprint returns that column of a mark that tx has met, or sql.ErrNoRows if the mark is gone.
	readFingerprint(ctx context.Context, tx Tx, hash []byte) ([]byte, error)

	writeResult(ctx context.Context, tx Tx, hash, result []byte) error
	// readResult and peek return sql.ErrNoRows if there is no mark.
	readResult(ctx context.Context, tx Tx, hash []byte) (stored, error)
	peek(ctx context.Context, hash []byte) (stored, error)

	ping(ctx context.Context) error
	create(ctx context.Context) error
	// purge deletes up to purgeBatch marks, and skips those that are locked.
	purge(ctx context.Context, retention time.Duration) (int64, error)

	// misuse explains an error that comes from another kind of database. It returns nil for any other.
	misuse(err error) error
}

// purgeBatch keeps each transaction of a purge short.
const purgeBatch = 500

// An owner says who has begun a transaction, and will end it.
type owner int

const (
	ownedByCaller owner = iota
	ownedByInbox
)

// A mark is what a claim writes besides its key.
type mark struct {
	ofDo bool // a result will follow
	fingerprints
}

// A claim is what came of an attempt to mark a key.
type claim struct {
	first bool
	pending
	onCommit func() // may be nil
}

// pending is what a commit must know of its transaction's claim.
type pending struct {
	ownMark string // on MySQL, a condition that finds one of the marks that it has made, if any

	standby     bool // commits wait for one
	unconfirmed bool // the standby may lack earlier marks until this transaction has committed
}

// stored is what a mark has besides its key. The result is nil unless Do made it.
type stored struct{ fingerprint, result []byte }

// hashOf is part of the stored format.
func hashOf(key string) []byte {
	hash := sha256.Sum256([]byte(key))
	return hash[:]
}

func random(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}
