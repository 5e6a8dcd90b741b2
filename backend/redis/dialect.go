package redis

import (
	"context"
	"errors"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
)

// A dialect is a set of commands and scripts for the operations. All three dialects store the same bytes
// and give the same answers, so processes need not agree on one.
type dialect struct {
	create   string // if empty, a claim is a bare SET
	swapMany string // if empty, each swap has a script of its own

	get, swap, patch, delete, fence, mark string
}

var (
	// fastDialect is for Redis 7 and later.
	fastDialect = &dialect{
		get: getScript, swap: swapScript, swapMany: swapManyScript, patch: patchScript, delete: deleteScript, fence: fenceScript, mark: markScript,
	}
	// scriptedDialect is for a server that has not yet shown that it runs our scripts. One that refuses them would accept
	// a bare SET, and the work would run and never be recorded. So here the claim is a script, and fails like the other calls.
	scriptedDialect = &dialect{
		create: createScript,
		get:    getScript, swap: swapScript, swapMany: swapManyScript, patch: patchScript, delete: deleteScript, fence: fenceScript, mark: markScript,
	}
	// plainDialect is for a server, such as Redis 6, that knows no script header, or no SET with both NX and GET.
	plainDialect = &dialect{
		create: plainCreateScript,
		get:    plainGetScript, swap: plainSwapScript, patch: plainPatchScript, delete: plainDeleteScript, fence: plainFenceScript, mark: plainMarkScript,
	}
)

// command returns the command for an operation that changes no list.
func (d *dialect) command(ctx context.Context, op *storekit.Op) goredis.Cmder {
	name := nameOf(op.Key)
	switch op.Kind {
	case storekit.Create:
		if d.create != "" {
			return goredis.NewCmd(ctx, "eval", d.create, 1, name, op.Value, millis(op.TTL))
		}
		return bareClaim(ctx, op)
	case storekit.Swap:
		return goredis.NewCmd(ctx, "eval", d.swap, 1, name, op.Old, op.Value, ttlOf(op))
	case storekit.Delete:
		return goredis.NewCmd(ctx, "eval", d.delete, 1, name, op.Old)
	case storekit.Fence:
		return goredis.NewCmd(ctx, "eval", d.fence, 2, name, siblingOf(op.Key), op.Old, millis(fenceMemory))
	default:
		return goredis.NewCmd(ctx, "eval", d.get, 1, name)
	}
}

func (d *dialect) swapAll(ctx context.Context, swaps []*storekit.Op) *goredis.Cmd {
	args := append(make([]any, 0, 3+4*len(swaps)), "eval", d.swapMany, len(swaps))
	for _, op := range swaps {
		args = append(args, nameOf(op.Key))
	}
	for _, op := range swaps {
		args = append(args, op.Old, op.Value, ttlOf(op))
	}
	return goredis.NewCmd(ctx, args...)
}

// ttlOf returns a script's argument for the TTL. A record in a list gets none, so that no volatile-* policy evicts it.
func ttlOf(op *storekit.Op) any {
	if op.TTL == backend.Forever && namesList(op.Key) {
		return ""
	}
	return millis(op.TTL)
}

// A dialectChooser chooses the dialect for one address by the answers that came from it.
//
// It learns from the calls themselves, and not from INFO. So it needs no permission, and does not
// depend on the version that a server claims, which may only speak Redis's protocol.
type dialectChooser struct {
	hasAnswered atomic.Bool // some batch has succeeded
	runsScripts atomic.Bool // a batch of scripts has succeeded, and nothing has failed since
	isOld       atomic.Bool // the server needs plainDialect; this stays set, since the plain scripts also work after an upgrade
}

func (c *dialectChooser) dialect() *dialect {
	switch {
	case c.isOld.Load():
		return plainDialect
	case c.runsScripts.Load():
		return fastDialect
	default:
		return scriptedDialect
	}
}

// learnDialect examines a batch that was sent in d. It returns the operations that must be sent again in
// another dialect: those that the server did not understand, and the bare claims that it has refused.
func (c *dialectChooser) learnDialect(d *dialect, ops []*storekit.Op) (again []*storekit.Op) {
	failed := false
	for _, op := range ops {
		if op.Err == nil {
			continue
		}
		failed = true
		if d != plainDialect && isTooOld(op.Err) {
			c.isOld.Store(true)
			again = append(again, op)
		} else if errors.Is(op.Err, errUnusualReply) {
			again = append(again, op)
		}
	}
	switch {
	case failed: // any failure may be a failover, or a permission that was taken away
		c.runsScripts.Store(false)
	case d != fastDialect: // bare SETs that succeed say nothing about scripts
		c.runsScripts.Store(true)
		c.hasAnswered.Store(true)
	}
	return again
}
