package redis

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/record"
)

// send answers a batch, and fails it if the server turns out not to be the one that it was meant for.
func (s *Store) send(ctx context.Context, ops []*storekit.Op) error {
	p, err := s.primaryOf(ctx, ops[0].Key)
	if err != nil {
		return err
	}
	if err := p.send(ctx, ops); err != nil {
		return p.explain(err)
	}
	return nil
}

func (p *primary) send(ctx context.Context, ops []*storekit.Op) error {
	s := p.store
	p.keepPolling(ops[0].Key, pollEvery)
	for _, op := range ops {
		if op.Kind == storekit.Delete && s.recent != nil {
			s.recent.Deleting(op.Key, oldOf(op))
		}
	}
	before, err := p.viewForSending(ctx)
	if err != nil {
		return err
	}
	ops, r, err := p.admit(ctx, before, ops)
	if err != nil || len(ops) == 0 {
		return err
	}

	sent := time.Now()
	isConfirmed := p.exchange(ctx, r, ops)
	if !slices.ContainsFunc(ops, func(op *storekit.Op) bool { return op.Err == nil }) {
		return nil
	}
	// If the client has reconnected meanwhile, another server may have answered, or this one may have gained a replica.
	after, err := p.currentView(ctx)
	if err != nil {
		return err
	}
	if after.incarnation == before.incarnation && s.replicasFor(after) > s.replicasFor(before) && !areDeletes(ops) {
		r.replicas = s.replicasFor(after)
		isConfirmed, err = p.confirmLate(ctx, r, ops)
		if err != nil {
			return err
		}
	}
	if err := p.remember(ctx, before.incarnation, sent, ops); err != nil {
		return err
	}
	if !isConfirmed || r.replicas < s.replicasFor(before) {
		p.withholdTaskSteps(ops)
	}
	return nil
}

// withholdTaskSteps fails the writes that finish a task's step, in a batch that no replica has confirmed. They stay stored and
// remembered, so as a rule the step does not run again. But a failover may lose them, so the task must not go on with their results.
func (p *primary) withholdTaskSteps(ops []*storekit.Op) {
	for _, op := range ops {
		// A swap that has missed keeps its answer. From that the attempt learns of its own withheld write, and can make the next.
		stands := op.Err == nil && op.Kind == storekit.Swap && bytes.Equal(op.Current, op.Value)
		if stands && record.FinishesTaskStep(changeOf(op)) {
			answer(op, p.explain(errReplicaAway))
		}
	}
}

// confirmLate waits for replicas after a batch was answered, because its primary has turned out to have one.
func (p *primary) confirmLate(ctx context.Context, r route, ops []*storekit.Op) (isConfirmed bool, err error) {
	unconfirmed := p.runReplicated(ctx, r, ops[0].Key, nil)
	for _, op := range ops {
		if unconfirmed != nil && op.Err == nil && p.store.needsReplica(op, unconfirmed) {
			answer(op, explain(unconfirmed))
		}
	}
	_, err = p.currentView(ctx) // the WAIT may have reached another server
	return unconfirmed == nil, err
}

// admit fails the operations that are not safe now, and returns the others with their route.
func (p *primary) admit(ctx context.Context, v *view, ops []*storekit.Op) ([]*storekit.Op, route, error) {
	s := p.store
	namespaces := s.namespacesOf(ops, make([]*namespace, 0, 1))
	refusal := v.awaitNewCalls(ctx, namespaces)
	r := prepareRoute(v, namespaces)
	if !s.isWithoutReplica(v) {
		r.replicas = s.replicasFor(v)
	} else if refusal == nil {
		refusal = errReplicaAway
	}

	if refusal != nil {
		ops = refuse(ops, p.explain(refusal), func(op *storekit.Op) bool { return !isRunningWork(op) })
	}
	if v.eviction == evictsAnything {
		ops = refuse(ops, evictionError{}, func(op *storekit.Op) bool { return op.Kind == storekit.Create && !isRunningWork(op) })
	}
	if !v.incarnation.isRestored() {
		if err := v.incarnation.restoration.KeysOf(ctx, ops); err != nil {
			return nil, route{}, err
		}
	}
	return ops, r, nil
}

// awaitNewCalls returns nil once the server takes new calls in these namespaces.
func (v *view) awaitNewCalls(ctx context.Context, namespaces []*namespace) error {
	if err := v.incarnation.awaitOpen(ctx); err != nil {
		return err
	}
	for _, n := range namespaces {
		if err := v.checkNamespace(ctx, n); err != nil {
			return err
		}
	}
	return nil
}

// isRunningWork reports whether op belongs to work that has its key already, and so can make no second winner.
func isRunningWork(op *storekit.Op) bool {
	return op.Kind == storekit.Delete || op.Kind == storekit.Fence || record.Continues(changeOf(op))
}

// refuse fails the operations that isRefused picks, and returns the others.
func refuse(ops []*storekit.Op, cause error, isRefused func(*storekit.Op) bool) (others []*storekit.Op) {
	for _, op := range ops {
		if isRefused(op) {
			answer(op, cause)
		} else {
			others = append(others, op)
		}
	}
	return others
}
