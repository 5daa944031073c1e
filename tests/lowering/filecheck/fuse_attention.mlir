// CHECK-LABEL: @sdpa
// CHECK: "anychip.attention"(%arg0, %arg1, %arg1, %none{{.*}}) {causal = true, empty_rows = "zero", scale = 2.500000e-01
// CHECK-NOT: scaled_dot_product_attention
!q = !torch.vtensor<[1,4,8,16],f32>
!k = !torch.vtensor<[1,2,8,16],f32>
func.func @sdpa(%q: !q, %k: !k) -> !q {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %zero = torch.constant.float 0.0
  %r = torch.aten.scaled_dot_product_attention %q, %k, %k, %none, %zero, %true, %none, %true : !q, !k, !k, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !q
  return %r : !q
}

// -----
// CHECK-LABEL: @written_out
// CHECK: %[[K:.*]] = torch.aten.permute %arg1
// CHECK: "anychip.attention"(%arg0, %[[K]], %arg2, %arg3) {causal = false, empty_rows = "nan", scale = 1.250000e-01
// CHECK-NOT: softmax
!t = !torch.vtensor<[2,2,8,8],f32>
func.func @written_out(%q: !t, %k: !t, %v: !t, %mask: !t) -> !t {
  %one = torch.constant.int 1
  %eight = torch.constant.int 8
  %last = torch.constant.int -1
  %false = torch.constant.bool false
  %s = torch.aten.matmul %q, %k : !t, !t -> !t
  %scaled = torch.aten.div.Scalar %s, %eight : !t, !torch.int -> !t
  %masked = torch.aten.add.Tensor %scaled, %mask, %one : !t, !t, !torch.int -> !t
  %p = torch.aten._softmax %masked, %last, %false : !t, !torch.int, !torch.bool -> !t
  %r = torch.aten.matmul %p, %v : !t, !t -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @softmax_over_the_queries
// CHECK-NOT: anychip.attention
!t = !torch.vtensor<[2,2,8,8],f32>
func.func @softmax_over_the_queries(%q: !t, %k: !t, %v: !t) -> !t {
  %axis = torch.constant.int 2
  %false = torch.constant.bool false
  %s = torch.aten.matmul %q, %k : !t, !t -> !t
  %p = torch.aten._softmax %s, %axis, %false : !t, !torch.int, !torch.bool -> !t
  %r = torch.aten.matmul %p, %v : !t, !t -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @weights_are_returned_too
// CHECK-NOT: anychip.attention
!t = !torch.vtensor<[2,2,8,8],f32>
func.func @weights_are_returned_too(%q: !t, %k: !t, %v: !t) -> (!t, !t) {
  %last = torch.constant.int 3
  %false = torch.constant.bool false
  %s = torch.aten.matmul %q, %k : !t, !t -> !t
  %p = torch.aten._softmax %s, %last, %false : !t, !torch.int, !torch.bool -> !t
  %r = torch.aten.matmul %p, %v : !t, !t -> !t
  return %r, %p : !t, !t
}
