// Package inbox marks a key as done inside your own PostgreSQL or MySQL transaction,
// so that the mark and the effect commit or roll back together.
//
// An effect then happens exactly once, on two conditions: it is a write in that
// transaction, and the duplicate comes before [Inbox.Purge] has deleted the mark.
// Anything else that the work does, such as a call to a payment provider, can repeat.
//
// A key that is or contains a [dedup.StepKey] is bound to the fingerprint of the step's call. If another
// request has marked it, each method that claims keys gives [dedup.ErrMismatch]. No other key is bound.
package inbox

import (
	"context"
	"fmt"
	"time"

	"github.com/dedup/dedup"
)

// An Inbox is the table dedup_inbox in one database. Tx is the driver's type of
// transaction. It is safe for concurrent use.
type Inbox[Tx any] struct {
	table table[Tx]
	flaw  error // why none of its calls can succeed, if that is known from the start
}

func newInbox[Tx any](t table[Tx], flaw error) *Inbox[Tx] { return &Inbox[Tx]{table: t, flaw: flaw} }

// RollsBack returns true: work that fails is undone. Package mq asks this of a Guard, an inbox,
// or your wrapper of either.
func (in *Inbox[Tx]) RollsBack() bool { return true }

// Check returns a [dedup.ErrInvalid] if no call of [Inbox.Once] with opts can succeed, as when the
// driver is for another kind of database. It asks the database nothing.
func (in *Inbox[Tx]) Check(opts ...dedup.CallOption) error {
	if len(opts) > 0 {
		return fmt.Errorf("%w: an inbox takes no Options: it has no lease or steps, and Purge sets its retention", dedup.ErrInvalid)
	}
	return in.flaw
}

// Claim marks key in tx, and reports whether it is the first to. If not, skip the
// work. While another transaction has claimed the key, Claim waits for its end.
//
// Commit tx also if it was not the first, and only then acknowledge. With a synchronous
// standby, that commit is what shows that the earlier work would outlive a failover.
// On PostgreSQL, Claim turns synchronous_commit on for tx if it is off.
//
// The wait can end in a serialization failure on PostgreSQL, under REPEATABLE READ or SERIALIZABLE,
// and in a deadlock error on MySQL. Run the transaction again, as for any such failure.
func (in *Inbox[Tx]) Claim(ctx context.Context, tx Tx, key string) (first bool, err error) {
	if err := checkKey(key); err != nil {
		return false, err
	}
	c, err := in.claim(ctx, tx, ownedByCaller, key, mark{})
	return c.first && err == nil, in.failure(err)
}

func checkKey(key string) error {
	if key == "" || len(key) > dedup.MaxKey {
		return fmt.Errorf("%w: the key has %d bytes, and must have 1 to %d", dedup.ErrInvalid, len(key), dedup.MaxKey)
	}
	return nil
}

var errArguments = fmt.Errorf("%w: an inbox needs a function, and takes no options", dedup.ErrInvalid)

// Once begins a transaction, claims key, runs fn and commits. fn gets the transaction
// from [Inbox.Tx]. An error or a panic in fn rolls all back. With this method an
// Inbox takes the place of a Guard in package mq; it accepts no options. Each running fn
// holds a connection, so one that also uses the pool can wait for ever on a full one.
//
// ran reports whether fn ran, so false with a nil error means that the work was done
// before. If the database fails before fn, the error is a [dedup.ErrUnavailable].
// If the commit fails, it is a [dedup.ErrUnknownOutcome], and it is safe to call again.
// On MySQL, fn must run no statement that commits by itself, such as TRUNCATE.
// "Done before" waits until a synchronous standby has the mark, and is an
// ErrUnavailable if ctx ends first.
func (in *Inbox[Tx]) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (ran bool, err error) {
	if len(opts) > 0 || fn == nil {
		return false, errArguments
	}
	return in.transact(ctx, key, work[Tx]{run: func(ctx context.Context, _ Tx) error { return fn(ctx) }})
}

// Tx returns the transaction of the [Inbox.Once], [Inbox.OnceBatch] or [Do] that gave out ctx,
// and panics outside one. Neither commit it nor roll it back.
func (in *Inbox[Tx]) Tx(ctx context.Context) Tx {
	tx, ok := ctx.Value(txKey[Tx]{in}).(Tx)
	if !ok {
		panic("inbox: Tx was called outside this inbox's Once or Do")
	}
	return tx
}

// Ping reports whether the database would take a claim. It writes a mark and takes it
// back, and waits for a synchronous standby as a claim does, so give ctx a deadline. A consumer
// can then wait out an outage, rather than take messages that it cannot work on.
func (in *Inbox[Tx]) Ping(ctx context.Context) error {
	if err := in.table.ping(ctx); err != nil {
		return in.unavailable(ctx, err)
	}
	return nil
}

// CreateTable runs [Schema] or [MySQLSchema] unless the table exists, so it never alters one. Many processes may call it at once.
func (in *Inbox[Tx]) CreateTable(ctx context.Context) error { return in.failure(in.table.create(ctx)) }

// Purge deletes the marks that are older than retention by the server's clock, and
// counts them. Their duplicates then count as new. Nothing else deletes marks, so
// call it regularly, with a retention beyond the latest redelivery or replay.
func (in *Inbox[Tx]) Purge(ctx context.Context, retention time.Duration) (purged int64, err error) {
	if retention <= 0 {
		return 0, fmt.Errorf("%w: the retention is %v, and must be positive", dedup.ErrInvalid, retention)
	}
	for {
		rows, err := in.table.purge(ctx, retention)
		purged += rows
		if err != nil || rows < purgeBatch {
			return purged, in.failure(err)
		}
	}
}
