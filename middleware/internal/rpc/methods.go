package rpc

import (
	"reflect"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

// protects reports whether a call needs a key, or passes through.
func (s *Server) protects(req Request) bool {
	if s.methods != nil {
		return slices.Contains(s.methods, req.Method) || slices.Contains(s.methods, req.WireMethod)
	}
	return !req.HasNoSideEffects && MayHaveEffects(req.Method) && !hasNoSideEffects(describeByRequest(req.Method, req.Message))
}

// MayHaveEffects reports false for a health check, and for a registered method whose idempotency_level is NO_SIDE_EFFECTS.
func MayHaveEffects(fullMethod string) bool {
	return !hasNoSideEffects(describe(fullMethod)) && !strings.HasPrefix(fullMethod, "/grpc.health.v1.Health/")
}

func hasNoSideEffects(method protoreflect.MethodDescriptor) bool {
	if method == nil {
		return false
	}
	opts, _ := method.Options().(*descriptorpb.MethodOptions)
	return opts.GetIdempotencyLevel() == descriptorpb.MethodOptions_NO_SIDE_EFFECTS
}

// splitMethod is given a name of the form "/package.Service/Method".
func splitMethod(fullMethod string) (protoreflect.FullName, protoreflect.Name) {
	service, method, _ := strings.Cut(strings.TrimPrefix(fullMethod, "/"), "/")
	return protoreflect.FullName(service), protoreflect.Name(method)
}

// registeredService returns nil for one that this program lacks, or that gogo/protobuf has generated.
func registeredService(name protoreflect.FullName) protoreflect.ServiceDescriptor {
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(name)
	service, _ := found.(protoreflect.ServiceDescriptor)
	return service
}

// describe returns nil unless the method is registered.
func describe(fullMethod string) protoreflect.MethodDescriptor {
	serviceName, methodName := splitMethod(fullMethod)
	service := registeredService(serviceName)
	if service == nil {
		return nil
	}
	return service.Methods().ByName(methodName)
}

// describeByRequest finds a method that gogo/protobuf has generated, if it is in one file with its request.
func describeByRequest(fullMethod string, req any) protoreflect.MethodDescriptor {
	request := descriptorOf(req)
	if request == nil || request.ParentFile() == nil {
		return nil
	}
	serviceName, methodName := splitMethod(fullMethod)
	service := request.ParentFile().Services().ByName(serviceName.Name())
	if service == nil || service.FullName() != serviceName {
		return nil
	}
	return service.Methods().ByName(methodName)
}

// ResponseTypeOf returns what the Go method for fullMethod returns, or nil if server has no such unary method.
func ResponseTypeOf(server any, fullMethod string) reflect.Type {
	if server == nil {
		return nil
	}
	_, name := splitMethod(fullMethod)
	method, ok := reflect.TypeOf(server).MethodByName(goName(string(name)))
	if !ok || method.Type.NumOut() != 2 || descriptorOf(newMessage(method.Type.Out(0))) == nil {
		return nil
	}
	return method.Type.Out(0)
}

// wordStart matches what the generators of Go code replace by a capital letter.
var wordStart = regexp.MustCompile(`(^|_)[a-z]|[0-9][a-z]`)

// goName turns "place_order" into "PlaceOrder".
func goName(name string) string {
	return wordStart.ReplaceAllStringFunc(name, func(start string) string {
		return strings.ToUpper(strings.TrimPrefix(start, "_"))
	})
}
