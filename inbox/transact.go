package inbox

import (
	"context"
	"errors"
	"fmt"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
)

// A work is what Once or Do does in its transaction.
type work[Tx any] struct {
	mark        mark
	run         func(context.Context, Tx) error
	onDuplicate func(context.Context, Tx) error // may be nil
}

type txKey[Tx any] struct{ inbox *Inbox[Tx] }

// transact claims key, and commits the work if that was the first claim.
func (in *Inbox[Tx]) transact(ctx context.Context, key string, w work[Tx]) (ran bool, err error) {
	if err := checkKey(key); err != nil {
		return false, err
	}
	missed := false
	for {
		ran, err = in.try(ctx, key, w)
		switch {
		case ran:
			return true, err
		case codeOf(err) == serializationFailure:
			// A duplicate that waited under a strict isolation level must look again to see the mark. On MySQL,
			// all but one of those that waited get a deadlock error when the first rolls back.
		case errors.Is(err, errNoMark) && !missed:
			// Purge has taken the mark since the claim met it. A mark that is missed twice is hidden from this user.
			missed = true
		default:
			return false, err
		}
	}
}

func (in *Inbox[Tx]) try(ctx context.Context, key string, w work[Tx]) (ran bool, err error) {
	tx, end, err := in.table.begin(ctx)
	if err != nil {
		return false, in.unavailable(ctx, err)
	}
	defer func() {
		reconnect := !ran && codeOf(err) == readOnly
		isLost := end(reconnect)
		if ran && isLost {
			err = afterLostConnection(ctx, err)
		}
	}()
	c, err := in.claim(ctx, tx, ownedByInbox, key, w.mark)
	if err == nil && !c.first && w.onDuplicate != nil {
		err = w.onDuplicate(ctx, tx)
	}
	if err != nil {
		return false, in.unavailable(ctx, err)
	}
	if !c.first && !c.unconfirmed {
		return false, nil
	}
	if c.first {
		workCtx := call.WorkOf(ctx).Begin(&call.Call{Key: key, Fingerprint: w.mark.own}).Under(ctx)
		if err := w.run(context.WithValue(workCtx, txKey[Tx]{in}, tx), tx); err != nil {
			return true, err
		}
	}
	if err := in.commit(ctx, tx, c.pending); err != nil {
		return c.first, commitError(ctx, c.first, err)
	}
	if c.onCommit != nil {
		c.onCommit()
	}
	return c.first, nil
}

// claim marks key in tx. If it is a step's key, it binds a new mark and checks an earlier one.
func (in *Inbox[Tx]) claim(ctx context.Context, tx Tx, by owner, key string, m mark) (claim, error) {
	hash := hashOf(key)
	if m.ofDo {
		// Do cannot work without the column, so it spares the round trip that asks for it.
		m.binding = call.BindingOf(ctx, key)
	} else {
		bound, err := in.bindingsOf(ctx, tx, key)
		if err != nil {
			return claim{}, err
		}
		m.binding = bound[string(hash)]
	}
	c, err := in.table.claim(ctx, tx, by, hash, m)
	if err == nil && !c.first && m.binding != "" {
		err = in.checkBinding(ctx, tx, hash, m.binding)
	}
	return c, err
}

func (in *Inbox[Tx]) commit(ctx context.Context, tx Tx, p pending) error {
	err := in.table.commit(ctx, tx, p)
	if err == nil && p.standby {
		// Some drivers cancel the wait for the standby when ctx ends, and the server calls that a success.
		return ctx.Err()
	}
	return err
}

func commitError(ctx context.Context, ofWork bool, cause error) error {
	if !isRefusedCommit(cause) {
		cause = afterLostConnection(ctx, cause)
	}
	if ofWork {
		return fmt.Errorf("%w: inbox: committing: %w", dedup.ErrUnknownOutcome, cause)
	}
	return fmt.Errorf("%w: inbox: waiting for the standby to have the mark: %w", dedup.ErrUnavailable, cause)
}
