// CHECK-LABEL: @softmax_in_half
// CHECK: %[[WIDE:.*]] = torch.aten.to.dtype %arg0
// CHECK: %[[RESULT:.*]] = torch.aten._softmax %[[WIDE]]{{.*}} -> !torch.vtensor<[8],f32>
// CHECK: torch.aten.to.dtype %[[RESULT]]{{.*}} -> !torch.vtensor<[8],f16>
!a = !torch.vtensor<[8],f16>
func.func @softmax_in_half(%x: !a) -> !a {
  %axis = torch.constant.int 0
  %false = torch.constant.bool false
  %y = torch.aten._softmax %x, %axis, %false : !a, !torch.int, !torch.bool -> !a
  return %y : !a
}

// -----
// CHECK-LABEL: @one_addition_rounds_once_anyway
// CHECK-NOT: torch.aten.to.dtype
// CHECK: return
!a = !torch.vtensor<[8],bf16>
func.func @one_addition_rounds_once_anyway(%x: !a) -> !a {
  %one = torch.constant.int 1
  %y = torch.aten.add.Tensor %x, %x, %one : !a, !a, !torch.int -> !a
  return %y : !a
}
