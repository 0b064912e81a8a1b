// torch 1.5 renamed AT_CHECK.
#pragma once
#define AT_CHECK TORCH_CHECK
