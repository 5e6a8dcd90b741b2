package mysql

import (
	"bytes"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/dedup/dedup/backend/storekit"
)

// A shortcut is one statement that commits by itself, in the place of a batch's transaction. There are two: an INSERT for
// Creates whose keys have no rows, and an UPDATE for one Swap or Delete whose old value stands. Three rules make them safe.
//
//  1. A shortcut applies all of its calls or none. If it applies none it has "missed", and the transaction answers them.
//     An UPDATE of several rows could apply some, and would not say which, so there is no such shortcut.
//  2. It answers only if it has changed a row, so its commit has waited for the disk and the replica. A duplicate
//     misses, and so does a retry that finds its own value. They get the transaction's scratch row.
//  3. It misses on a read-only server, and in a session that would not commit it.
//
// A borrowed pool gets no shortcuts. Its session may wait long for a lock, or be in a transaction that its last user has
// left open. The statements that guard against this are most of what a lone call's transaction costs.

var errMissed = errors.New("the shortcut has written nothing")

// mustMiss is rule 3. The store turns autocommit on when it connects, but a proxy could hand it another session.
// It need not ask for innodb_read_only, under which the server lets nobody write.
const mustMiss = `(` + isReadOnly + ` OR @@SESSION.autocommit = 0)`

// forecastFor returns nil if b has no shortcut.
func (s *Store) forecastFor(b batch) *forecast {
	if !s.ownsDB || s.oneByOne.Load() { // execText sends two statements in one request
		return nil
	}
	if !slices.ContainsFunc(b, func(op *storekit.Op) bool { return op.Kind != storekit.Create }) {
		return &s.inserts
	}
	// A Swap for the same value may write nothing. Its row would count all the same in a session with clientFoundRows, as a proxy's may be.
	op := b[0]
	changesValue := op.Kind == storekit.Delete || op.Kind == storekit.Swap && !bytes.Equal(op.Old, op.Value)
	if len(b) == 1 && changesValue {
		return &s.updates
	}
	return nil
}

// takeShortcut answers the calls of b. After an error other than errMissed, they may have been applied.
func (s *Store) takeShortcut(ctx context.Context, b batch) error {
	var rows int64
	err := s.withConn(ctx, func(conn *sql.Conn, _ string) error {
		err := conn.Raw(func(own any) (err error) {
			rows, err = own.(*ownConn).execShortcut(ctx, b)
			return err
		})
		if err != nil && !isMiss(err) && !timedOutOnLock(err) {
			discard(conn) // for the reason that transactOn gives
		}
		return err
	})
	switch {
	case isMiss(err), err == nil && rows != int64(len(b)):
		return errMissed
	case err != nil:
		return explain(err)
	}
	for _, op := range b {
		op.Current, op.Err = op.Value, nil
	}
	return nil
}

// isMiss reports whether err shows that a shortcut has written nothing, and that the transaction may get further.
func isMiss(err error) bool {
	switch codeOf(err) {
	case duplicateKey, deadlock, outOfRange, refusedByOption:
		return true
	}
	return errors.Is(err, errNotPrepared)
}

// execShortcut prefers a prepared statement, which the server need not parse, and whose values need no encoding.
// The text for several calls depends on their number, and that of a patch on its edits, so neither is prepared.
func (c *ownConn) execShortcut(ctx context.Context, b batch) (rows int64, err error) {
	if c.isMariaDB && len(b) == 1 && b[0].Patch == nil {
		text, args := preparedShortcut(b[0])
		return c.execPrepared(ctx, text, args)
	}
	return c.execText(ctx, b.textShortcut())
}

func (b batch) textShortcut() string {
	op := b[0]
	if op.Kind != storekit.Create {
		return updateOne(newValue(op), expiryLiteral(op), keyLiteral(op.Key), matchesOld(op))
	}
	first := insertRows + row(keyLiteral(op.Key), bytesLiteral(op.Value), failIfMustMiss(expiryLiteral(op)))
	if len(b) == 1 {
		return first
	}
	return first + "," + joinEach(b[1:], ",", rowOf)
}

func preparedShortcut(op *storekit.Op) (text string, args []driver.Value) {
	expiry, expiryArgs := expiryParameter(op)
	if op.Kind == storekit.Create {
		return insertRows + row("?", "?", failIfMustMiss(expiry)), slices.Concat([]driver.Value{op.Key, op.Value}, expiryArgs)
	}
	// A Delete's Value is a nil slice, which the driver sends as NULL.
	return updateOne("?", expiry, "?", "value = ?"), slices.Concat([]driver.Value{op.Value}, expiryArgs, []driver.Value{op.Key, op.Old})
}

func updateOne(value, expiry, key, isOld string) string {
	return `UPDATE ` + recordsByKey + ` SET value = ` + value + `, expires_at = ` + expiry +
		` WHERE record_key = ` + key + ` AND ` + isOld + ` AND expires_at > ` + now + ` AND ` + mustMiss + ` = 0`
}

// failIfMustMiss is for an INSERT, which has no WHERE. It overflows as checkWritable does.
func failIfMustMiss(value string) string { return `IF(~0 + ` + mustMiss + `, ` + value + `, NULL)` }

// expiryParameter is expiryLiteral for a prepared statement.
func expiryParameter(op *storekit.Op) (expression string, args []driver.Value) {
	if date, isFixed := fixedExpiry(op); isFixed {
		return date, nil
	}
	return now + `+INTERVAL ? MICROSECOND`, []driver.Value{microseconds(op.TTL)}
}

// hitsToResume is how many batches in a row must write all of their values before a shortcut that has missed is tried again.
// So at most 1 batch in 33 pays for a miss. If a share p of batches have a duplicate at random, it is p(1-p)³², or at most 1 in 88.
const hitsToResume = 32

// A forecast says whether a shortcut is worth trying, since a miss costs a round trip. It affects only speed. The zero value says yes.
type forecast struct{ hitsNeeded atomic.Int32 }

func (f *forecast) isGood() bool { return f.hitsNeeded.Load() <= 0 }

func (f *forecast) noteMiss() { f.hitsNeeded.Store(hitsToResume) }

// learnFrom takes a batch that a transaction has answered.
func (f *forecast) learnFrom(b batch) {
	if slices.ContainsFunc(b, func(op *storekit.Op) bool { return !bytes.Equal(op.Current, op.Value) }) {
		f.noteMiss()
	} else {
		f.hitsNeeded.Add(-1)
	}
}
