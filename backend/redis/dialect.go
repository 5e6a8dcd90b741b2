package redis

import (
	"context"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
)

// A dialect is one way to put the operations to a server. All three store the same bytes
// and give the same answers, so that processes need not agree on one.
type dialect struct {
	create   string // if empty, a claim is a bare SET
	swapMany string // if empty, each swap has a script of its own

	get, swap, delete, fence, mark string
}

var (
	// fast is for Redis 7 and later.
	fast = &dialect{
		get: getScript, swap: swapScript, swapMany: swapManyScript, delete: deleteScript, fence: fenceScript, mark: markScript,
	}
	// wary is for a server that may not run our scripts. It would accept a bare SET, and the work
	// would run and never be recorded. So here the claim is a script, and fails with the others.
	wary = &dialect{
		create: createScript,
		get:    getScript, swap: swapScript, swapMany: swapManyScript, delete: deleteScript, fence: fenceScript, mark: markScript,
	}
	// plain is for a server that knows no script header, or no SET with both NX and GET.
	plain = &dialect{
		create: plainCreateScript,
		get:    plainGetScript, swap: plainSwapScript, delete: plainDeleteScript, fence: plainFenceScript, mark: plainMarkScript,
	}
)

func (d *dialect) command(ctx context.Context, op *storekit.Op) *goredis.Cmd {
	switch op.Kind {
	case storekit.Create:
		if d.create != "" {
			return goredis.NewCmd(ctx, "eval", d.create, 1, op.Key, op.Value, millis(op.TTL))
		}
		// With GET, a resent SET tells the winner that it won. SETNX would say no.
		return goredis.NewCmd(ctx, "set", op.Key, op.Value, "nx", "get", "px", millis(op.TTL))
	case storekit.Swap:
		return goredis.NewCmd(ctx, "eval", d.swap, 1, op.Key, op.Old, op.Value, millis(op.TTL))
	case storekit.Delete:
		return goredis.NewCmd(ctx, "eval", d.delete, 1, op.Key, op.Old)
	case storekit.Fence:
		return goredis.NewCmd(ctx, "eval", d.fence, 2, op.Key, beside(op.Key), op.Old, millis(fenceMemory))
	default:
		return goredis.NewCmd(ctx, "eval", d.get, 1, op.Key)
	}
}

func (d *dialect) swapAll(ctx context.Context, swaps []*storekit.Op) *goredis.Cmd {
	args := append(make([]any, 0, 3+4*len(swaps)), "eval", d.swapMany, len(swaps))
	for _, op := range swaps {
		args = append(args, op.Key)
	}
	for _, op := range swaps {
		args = append(args, op.Old, op.Value, millis(op.TTL))
	}
	return goredis.NewCmd(ctx, args...)
}

// dialects holds what the answers from one address have shown, and chooses the dialect by it.
//
// We learn from the calls themselves, and not from INFO. So this needs no permission, and
// does not rest on the version that a server which only speaks Redis's protocol claims.
type dialects struct {
	answered atomic.Bool // some batch has succeeded
	trusted  atomic.Bool // a batch of scripts has succeeded, and nothing has failed since
	old      atomic.Bool // it stays set, since the plain scripts also work after an upgrade
}

func (p *dialects) dialect() *dialect {
	switch {
	case p.old.Load():
		return plain
	case p.trusted.Load():
		return fast
	default:
		return wary
	}
}

// learn looks at a batch that was sent in d. It returns the operations that the server
// did not understand, and so did not run.
func (p *dialects) learn(d *dialect, ops []*storekit.Op) (again []*storekit.Op) {
	failed := false
	for _, op := range ops {
		if op.Err == nil {
			continue
		}
		failed = true
		if d != plain && isTooOld(op.Err) {
			p.old.Store(true)
			again = append(again, op)
		}
	}
	switch {
	case failed: // any failure may be a failover, or a permission that was taken away
		p.trusted.Store(false)
	case d != fast: // bare SETs that succeed say nothing about scripts
		p.trusted.Store(true)
		p.answered.Store(true)
	}
	return again
}
