package redis

import (
	"bytes"
	"context"
	"errors"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
)

// This file sends a claim as a bare SET, whose reply the client does not parse.
//
// A claim that wins gets the nil reply. go-redis would turn that into an error, and examine the error in some
// twenty ways, which takes a tenth of the CPU time of a lone call.
//
// But the client does not see a refusal in a raw reply either, such as READONLY or ASK, so it would not leave a replica or
// follow a redirection. Therefore a claim that gets neither nil nor a value is sent again as a script, whose reply the
// client parses: see [dialectChooser.learnDialect]. That is safe like any retry, since a claim that has won finds its own value.

var errUnusualReply = errors.New("the server has answered a claim with neither a value nor nil")

func bareClaim(ctx context.Context, op *storekit.Op) *goredis.RawCmd {
	// With GET, a resent SET tells the winner that it won. SETNX would say no.
	return goredis.NewRawCmd(ctx, "set", nameOf(op.Key), op.Value, "nx", "get", "px", millis(op.TTL))
}

// replyOfBareClaim is [replyOf] for a raw reply. The client has checked that the reply is complete.
func replyOfBareClaim(command *goredis.RawCmd) any {
	const endOfLine, nilInRESP2, nilInRESP3 = "\r\n", "$-1\r\n", "_\r\n"
	raw, err := command.Result()
	switch {
	case err != nil:
		return err
	case len(raw) == 0:
		return errNotRun
	case string(raw) == nilInRESP2 || string(raw) == nilInRESP3:
		return nil
	case raw[0] == '$': // a line with the length, and then a line with the value
		_, value, _ := bytes.Cut(raw, []byte(endOfLine))
		return bytes.TrimSuffix(value, []byte(endOfLine))
	default:
		return errUnusualReply
	}
}
