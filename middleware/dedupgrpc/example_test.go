package dedupgrpc_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

func ExampleUnaryServerInterceptor() {
	guard, err := dedup.Open(context.Background(), "memory://")
	if err != nil {
		log.Panic(err)
	}
	defer guard.Close()

	// A server takes it as grpc.NewServer(grpc.ChainUnaryInterceptor(authenticate, once)).
	once := dedupgrpc.UnaryServerInterceptor(guard, func(context.Context) string { return "ann" })

	orders := 0
	place := func(context.Context, any) (any, error) {
		orders++
		return wrapperspb.String(fmt.Sprint("order ", orders)), nil
	}
	ctx := metadata.NewIncomingContext(context.Background(), metadata.Pairs("idempotency-key", "8e03978e"))
	for range 2 {
		resp, err := once(ctx, wrapperspb.String("tea"), &grpc.UnaryServerInfo{FullMethod: "/shop.Orders/Place"}, place)
		fmt.Println(resp.(*wrapperspb.StringValue).GetValue(), err)
	}
	// Output:
	// order 1 <nil>
	// order 1 <nil>
}
