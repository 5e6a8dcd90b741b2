package zk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"

	gozk "github.com/go-zookeeper/zk"

	"github.com/dedup/dedup/backend/storekit"
)

func (s *Store) send(ctx context.Context, ops []*storekit.Op) error {
	for _, op := range ops {
		op.Err = s.answer(ctx, op)
	}
	return nil
}

func (s *Store) answer(ctx context.Context, op *storekit.Op) error {
	apply := func() error { return s.tree.apply(ctx, op) }
	if op.Kind != storekit.Create {
		return s.repeat(ctx, apply)
	}
	if err := s.throttle.wait(ctx); err != nil {
		return fmt.Errorf("waiting for expired records to be swept: %w", err)
	}
	err := s.repeat(ctx, apply)
	if err == nil && !bytes.Equal(op.Current, op.Value) {
		s.throttle.grant(1) // a duplicate has added no record
	}
	return err
}

// apply answers op, or returns errChanged if it must start again.
func (t tree) apply(ctx context.Context, op *storekit.Op) error {
	path := t.pathOf(op.Key)
	if op.Kind == storekit.Create {
		if err := t.create(newNode(path, op.Value, op.TTL)); !errors.Is(err, gozk.ErrNodeExists) {
			op.Current = op.Value
			return err
		}
	}
	n, err := t.load(path)
	switch op.Current = n.valueOrNil(); {
	case err != nil:
		return err
	case n == nil && op.Kind == storekit.Create:
		return errChanged // the node that was in the way had expired
	case n == nil || !bytes.Equal(n.value, op.Old):
		return nil
	case op.Kind == storekit.Fence:
		op.Fence = uint64(n.stat.Mzxid) // zxids only rise, across all nodes
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case op.Kind == storekit.Delete:
		op.Current = nil
		return t.remove(n)
	}
	op.Current, n.value, n.ttl = op.Value, op.Value, op.TTL
	return t.update(n)
}

// repeat runs try until it does not report errChanged. try blocks in the client, whatever ctx does.
func (s *Store) repeat(ctx context.Context, try func() error) error {
	err := errChanged
	for errors.Is(err, errChanged) {
		if err = ctx.Err(); err == nil {
			err = try()
		}
	}
	if err != nil {
		s.leaveIfDiverged(ctx, err)
		return fmt.Errorf("under %s: %w", s.tree.root, err)
	}
	return nil
}

// repeatUntilDone is repeat for what the kit does not send. It returns when ctx ends.
func (s *Store) repeatUntilDone(ctx context.Context, try func() error) error {
	done := make(chan error, 1)
	go func() { done <- s.repeat(ctx, try) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// leaveIfDiverged warns as well, since a retry on the next server hides the error.
func (s *Store) leaveIfDiverged(ctx context.Context, err error) {
	diverged, ok := errors.AsType[*divergedError](err)
	if ok && s.moveOn != nil && s.tree.conn.SessionID() == diverged.session && s.left.Swap(diverged.session) != diverged.session {
		slog.WarnContext(ctx, "dedup: leaving a ZooKeeper server", "error", err)
		s.moveOn()
	}
}
