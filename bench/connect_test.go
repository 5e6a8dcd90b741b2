package bench

import (
	"context"
	"crypto/sha256"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	goredis "github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup/middleware/dedupconnect"
)

// BenchmarkConnect makes unary calls over loopback, to a handler that returns its request.
func BenchmarkConnect(b *testing.B) {
	for _, size := range []struct {
		name  string
		bytes int
	}{{"100B", 100}, {"256KiB", 256 << 10}} {
		b.Run(size.name+"/first", func(b *testing.B) { compareOnConnect(b, size.bytes, false) })
		b.Run(size.name+"/replay", func(b *testing.B) { compareOnConnect(b, size.bytes, true) })
	}
}

func compareOnConnect(b *testing.B, size int, isReplay bool) {
	const procedure = "/shop.Orders/Place"
	f := onRedis(b)
	if isReplay {
		f.reset = nil
	}
	httpClient := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1024}}
	message := wrapperspb.String(strings.Repeat("x", size))
	echo := func(_ context.Context, req *wrapperspb.StringValue) (*wrapperspb.StringValue, error) { return req, nil }
	through := func(interceptors ...connect.Interceptor) call {
		// Without the second option, most of the time would go to gzip.
		server := httptest.NewServer(connect.NewUnaryHandlerSimple(procedure, echo, connect.WithInterceptors(interceptors...), connect.WithCompression("gzip", nil, nil)))
		b.Cleanup(server.Close)
		client := connect.NewClient[wrapperspb.StringValue, wrapperspb.StringValue](httpClient, server.URL+procedure)
		send := func(ctx context.Context, key string) error {
			req := connect.NewRequest(message)
			req.Header().Set("Idempotency-Key", key)
			resp, err := client.CallUnary(ctx, req)
			return expect(err == nil && len(resp.Msg.GetValue()) == size, err)
		}
		if !isReplay {
			return send
		}
		must(b, send(b.Context(), "done"))
		return func(ctx context.Context, _ string) error { return send(ctx, "done") }
	}
	f.add("SetNX, then a script", through(connectByHand(f.client)))
	f.add("dedupconnect", through(dedupconnect.NewInterceptor(f.guard, dedupconnect.Everyone)))
	f.add("unprotected", through())
	f.compare()
}

// connectByHand claims a key and stores the response, after a hash of the request. It renews no lease, encrypts nothing and keeps no headers.
func connectByHand(client *goredis.Client) connect.UnaryInterceptorFunc {
	return func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			content, err := proto.MarshalOptions{Deterministic: true}.Marshal(req.Any().(proto.Message))
			if err != nil {
				return nil, err
			}
			hash := sha256.Sum256(content)
			key, me := req.Spec().Procedure+":"+req.Header().Get("Idempotency-Key"), owner()
			won, err := client.SetNX(ctx, key, me, ttl).Result()
			if err != nil {
				return nil, err
			}
			if !won {
				return replayByHand(ctx, client, key, hash)
			}
			resp, err := next(ctx, req)
			if err != nil {
				return nil, errors.Join(err, client.Del(ctx, key).Err())
			}
			stored, err := proto.MarshalOptions{}.MarshalAppend(hash[:], resp.Any().(proto.Message))
			if err != nil {
				return nil, err
			}
			return resp, expect(recordScript.Run(ctx, client, []string{key}, me, stored, (24 * time.Hour).Milliseconds()).Bool())
		}
	}
}

func replayByHand(ctx context.Context, client *goredis.Client, key string, hash [sha256.Size]byte) (connect.AnyResponse, error) {
	stored, err := client.Get(ctx, key).Bytes()
	if err != nil {
		return nil, err
	}
	if len(stored) < len(hash) || [sha256.Size]byte(stored) != hash {
		return nil, connect.NewError(connect.CodeAborted, errors.New("in flight, or another request"))
	}
	message := &wrapperspb.StringValue{}
	return connect.NewResponse(message), proto.Unmarshal(stored[len(hash):], message)
}
