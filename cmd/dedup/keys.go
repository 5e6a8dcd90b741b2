package main

import (
	"context"
	"fmt"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
)

type keyFlags struct {
	Key   string   `placeholder:"KEY" help:"The key, as it is given to Do or Once."`
	Parts []string `name:"part" sep:"none" placeholder:"PART" help:"In place of --key: one part of dedup.Key(parts...). Repeat it for each, in order."`
}

const partsHelp = `The middleware and the consumers make these keys:

	--part http --part CALLER --part POST --part /path --part IDEMPOTENCY-KEY
	--part grpc --part CALLER --part /package.Service/Method --part KEY
	--part mq --part CONSUMER --part STREAM-QUEUE-OR-TOPIC --part MESSAGE-ID

With Everyone, the caller is urn:dedup:everyone. The path has no query, and its escapes are decoded but for %2F and %25. The key has no quotes. Write --part=-x for a part that starts with a dash. Locks, tokens and the inbox's marks cannot be named.`

// open returns the key, and a Guard on the store that has it.
func (k keyFlags) open(ctx context.Context, c *cli) (g *dedup.Guard, key string, err error) {
	if key = k.Key; (key == "") == (k.Parts == nil) {
		return nil, "", fmt.Errorf("%w: give either --key or --part", dedup.ErrInvalid)
	}
	if k.Parts != nil {
		key = dedup.Key(k.Parts...)
	}
	if g, err = c.open(ctx, c.logger()); err != nil {
		return nil, "", err
	}
	if u, err := backend.ParseURL(c.URL); err == nil && u.Scheme == "memory" {
		c.logger().Warn("dedup: memory:// starts empty, and forgets all when this process ends")
	}
	return g, key, nil
}

type keyReport struct {
	Status string `json:"status"`
	failure
}

func (r *keyReport) String() string { return r.Status + "\n" }

type inspectCommand struct{ keyFlags }

func (*inspectCommand) Help() string { return partsHelp }

func (i *inspectCommand) execute(ctx context.Context, c *cli) (report, error) {
	g, key, err := i.open(ctx, c)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	status, err := g.Inspect(ctx, key)
	if err != nil {
		return nil, err
	}
	return &keyReport{Status: string(status)}, nil
}

type forgetCommand struct{ keyFlags }

func (*forgetCommand) Help() string {
	return "Prints forgotten, or absent if there was no record. Running work cannot be forgotten: stop its process, and the key is free when its lease is over.\n\n" + partsHelp
}

func (f *forgetCommand) execute(ctx context.Context, c *cli) (report, error) {
	g, key, err := f.open(ctx, c)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	// Forget alone would report success for a mistyped key.
	status, err := g.Inspect(ctx, key)
	if err != nil {
		return nil, err
	}
	if status == dedup.StatusAbsent {
		return &keyReport{Status: string(status)}, nil
	}
	if err := g.Forget(ctx, key); err != nil {
		return nil, err
	}
	return &keyReport{Status: "forgotten"}, nil
}
