package bench

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"connectrpc.com/connect"
	goredis "github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/dedup/dedup/middleware/dedupconnect"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

// These benchmarks make unary calls over loopback, to a handler that returns its request.

const procedure = "/shop.Orders/Place"

// eachMessage runs compare for first calls and replays of a few messages.
func eachMessage(b *testing.B, compare func(f *redisField, message *structpb.Value, kind repeat)) {
	items := make([]any, 1000)
	for i := range items {
		items[i] = map[string]any{"sku": fmt.Sprint("A-", i), "count": i, "gift": i%7 == 0}
	}
	for _, m := range []struct {
		name    string
		content any
	}{{"100B", strings.Repeat("x", 100)}, {"256KiB", strings.Repeat("x", 256<<10)}, {"1000maps", items}} {
		message, err := structpb.NewValue(m.content)
		must(b, err)
		for _, kind := range []repeat{first, replay} {
			b.Run(m.name+"/"+string(kind), func(b *testing.B) {
				f := onRedis(b)
				if proto.Size(message) > 1000 {
					f.mostCallers = 8
				}
				compare(f, message, kind)
			})
		}
	}
}

// callOnce is the work of a hand-written interceptor.
func callOnce(ctx context.Context, client *goredis.Client, key string, request any, handle func() (any, error)) (*structpb.Value, error) {
	content, err := proto.MarshalOptions{Deterministic: true}.Marshal(request.(proto.Message))
	if err != nil {
		return nil, err
	}
	response := &structpb.Value{}
	stored, isReplay, err := answerOnce(ctx, client, procedure+":"+key, content, func() ([]byte, error) {
		answer, err := handle()
		if err != nil {
			return nil, err
		}
		response = answer.(*structpb.Value)
		return proto.Marshal(response)
	})
	if isReplay {
		err = proto.Unmarshal(stored, response)
	}
	return response, err
}

func BenchmarkGRPC(b *testing.B) {
	eachMessage(b, func(f *redisField, message *structpb.Value, kind repeat) {
		byHand := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			key := metadata.ValueFromIncomingContext(ctx, "idempotency-key")[0]
			return callOnce(ctx, f.client, key, req, func() (any, error) { return handle(ctx, req) })
		}
		f.addAs(kind, "SetNX, then a script", throughGRPC(f.b, message, byHand))
		f.addAs(kind, "dedupgrpc", throughGRPC(f.b, message, dedupgrpc.UnaryServerInterceptor(f.guard, dedupgrpc.Everyone)))
		f.compare()
	})
}

func throughGRPC(b *testing.B, message *structpb.Value, interceptor grpc.UnaryServerInterceptor) call {
	echo := func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		request := &structpb.Value{}
		if err := decode(request); err != nil {
			return nil, err
		}
		return intercept(ctx, request, &grpc.UnaryServerInfo{FullMethod: procedure}, func(_ context.Context, req any) (any, error) { return req, nil })
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(interceptor))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "shop.Orders", Methods: []grpc.MethodDesc{{MethodName: "Place", Handler: echo}}}, nil)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(b, err)
	go func() { _ = server.Serve(listener) }() // A failure shows in the calls.
	b.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(b, err)
	b.Cleanup(func() { _ = conn.Close() })
	return func(ctx context.Context, key string) error {
		response := &structpb.Value{}
		err := conn.Invoke(metadata.AppendToOutgoingContext(ctx, "idempotency-key", key), procedure, message, response)
		return expect(response.GetKind() != nil, err)
	}
}

func BenchmarkConnect(b *testing.B) {
	eachMessage(b, func(f *redisField, message *structpb.Value, kind repeat) {
		byHand := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
			return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
				response, err := callOnce(ctx, f.client, req.Header().Get("Idempotency-Key"), req.Any(), func() (any, error) {
					resp, err := next(ctx, req)
					if err != nil {
						return nil, err
					}
					return resp.Any(), nil
				})
				return connect.NewResponse(response), err
			}
		})
		f.addAs(kind, "SetNX, then a script", throughConnect(f.b, message, byHand))
		f.addAs(kind, "dedupconnect", throughConnect(f.b, message, dedupconnect.NewInterceptor(f.guard, dedupconnect.Everyone)))
		f.compare()
	})
}

func throughConnect(b *testing.B, message *structpb.Value, interceptor connect.Interceptor) call {
	echo := func(_ context.Context, req *structpb.Value) (*structpb.Value, error) { return req, nil }
	// Without the second option, most of the time would go to gzip.
	server := httptest.NewServer(connect.NewUnaryHandlerSimple(procedure, echo, connect.WithInterceptors(interceptor), connect.WithCompression("gzip", nil, nil)))
	b.Cleanup(server.Close)
	httpClient := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1024}}
	client := connect.NewClient[structpb.Value, structpb.Value](httpClient, server.URL+procedure)
	return func(ctx context.Context, key string) error {
		req := connect.NewRequest(message)
		req.Header().Set("Idempotency-Key", key)
		resp, err := client.CallUnary(ctx, req)
		return expect(err == nil && resp.Msg.GetKind() != nil, err)
	}
}
